"""Device code: targets, GPUs, fatbins, cubins and HIP bundles. Bytes in, bytes out."""
