"""From a model and prompts to the tokens that follow."""
