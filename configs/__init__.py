"""The bundled configs, installed as `cl_lightning.configs`."""
