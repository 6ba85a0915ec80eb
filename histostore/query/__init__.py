"""Documents that say what happened, with no judgement."""
