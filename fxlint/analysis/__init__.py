"""From a recording to facts about each tensor, and the alarms that can go wrong."""
