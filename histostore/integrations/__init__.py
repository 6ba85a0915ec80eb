"""One module for each job framework. Importing this package imports none of them."""
