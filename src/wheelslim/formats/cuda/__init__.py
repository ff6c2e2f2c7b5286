"""NVIDIA's fatbins, and the cubins and PTX in them."""
