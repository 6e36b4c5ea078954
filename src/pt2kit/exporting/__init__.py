"""From a pretrained model, or a function of the user's, to programs and the eager answers."""
