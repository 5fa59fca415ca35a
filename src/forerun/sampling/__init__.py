"""The sampler chain and its seeded noise."""
