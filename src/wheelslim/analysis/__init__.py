"""Work out what the reports say, from inventories, plans and finished builds."""
