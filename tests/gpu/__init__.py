"""What needs a GPU. One is enough. These tests import nothing beyond the course's own needs, less JupyterLab."""
