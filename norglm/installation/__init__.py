"""Prepares a machine: checks the installation, and downloads the resources that a recipe needs."""
