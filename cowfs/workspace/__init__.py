"""An open workspace and its callers, as restores, queries and upkeep see them."""
