"""A package for each job framework. Importing this one imports none of them."""
