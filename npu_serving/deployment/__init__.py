"""Deploys one model on its devices, with fallback and checks of its accuracy."""
