"""Ops that only move elements: views, reshapes, concatenations and broadcasts."""
