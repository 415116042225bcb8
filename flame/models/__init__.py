"""Building models and giving them their first weights."""
