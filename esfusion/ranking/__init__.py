"""From each leg's hits to one ranked list, by pure functions that serving and tuning share."""
