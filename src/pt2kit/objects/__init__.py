"""Records to live torch objects and back, without FX. Importing it imports torch."""
