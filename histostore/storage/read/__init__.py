"""Reading a namespace. Workers import from here too, so this file imports nothing."""
