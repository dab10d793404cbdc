"""Carries out a plan, through the same editor and gate as any other change."""
