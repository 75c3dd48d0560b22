"""The hooks that watch a run while it trains. A new one belongs here."""
