"""`kvrelay host`: offers the models in a folder, and runs a worker process for each that is loaded."""
