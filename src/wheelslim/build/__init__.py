"""Build and publish: carry a plan out, and give the verified files their names."""
