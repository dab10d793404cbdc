"""Carries out a plan. Its writes are recorded like any others, so a restore can itself be taken back."""
