"""What a policy can play turn by turn."""
