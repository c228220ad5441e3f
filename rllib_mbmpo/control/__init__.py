"""Acts on a plant: the controllers, the limits that they keep, and the checks on their actions."""
