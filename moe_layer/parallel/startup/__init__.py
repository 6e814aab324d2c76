"""What happens before the first collective: ranks meet, compare their devices, and choose a network."""
