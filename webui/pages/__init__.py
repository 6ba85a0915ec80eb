"""Each page runs its queries and builds its figures. Its template has the words and the layout."""
