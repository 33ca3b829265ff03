"""Each device's memory budget, and estimates of what a model will take."""
