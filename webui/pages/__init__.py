"""One module for each page: it asks the queries and hands the answers to a template."""
