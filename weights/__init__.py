"""The bundled model. This file makes it a package, so it can be located after installation."""
