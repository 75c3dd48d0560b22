"""Users' own recipes: finding them, and adapting what people usually write to what the loop expects."""
