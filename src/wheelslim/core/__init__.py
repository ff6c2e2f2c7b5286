"""The one pass: inventory, plan, rewrite, pack, verify, publish."""
