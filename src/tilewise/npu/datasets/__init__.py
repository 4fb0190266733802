"""Internal: arrays, archives and images as samples for a model's inputs."""
