"""From a recording to facts about each tensor, and the events that can go wrong."""
