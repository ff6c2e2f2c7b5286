"""GPUs: the facts about them, lists of them, and which slice each one loads."""
