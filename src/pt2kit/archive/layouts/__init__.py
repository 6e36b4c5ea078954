"""How each range of torch releases stores weights and sample inputs."""
