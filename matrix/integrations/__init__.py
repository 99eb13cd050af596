"""Other tools' executors and launchers, on MATRIX. They use only the names in `matrix.__all__`."""
