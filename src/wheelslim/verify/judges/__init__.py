"""What indexes, installers and loaders demand."""
