"""One module for each page: it runs the queries and renders a template."""
