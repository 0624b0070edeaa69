"""The machine that offers its devices: `kvrelay lend`."""
