"""One module for each thing that wheelslim does."""
