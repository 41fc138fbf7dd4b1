"""Budgets, weights, epoch samplers and step schedules. They import only numpy."""
