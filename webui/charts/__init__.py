"""Plotly figures as plain dicts, which cost a tenth of graph objects to build."""
