"""The cards at the top of the home page: a module and a template of the same name for each."""
