"""Tools for developing tconv. They run from a checkout, and are never installed."""
