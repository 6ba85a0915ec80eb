"""The checker: it writes down the incidents, and tells people of them."""
