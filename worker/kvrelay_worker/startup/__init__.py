"""From a worker's settings to a loaded model and the parts around it."""
