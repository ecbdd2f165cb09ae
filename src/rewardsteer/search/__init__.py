"""What a method can do, when text may be shown, and how requirements are met."""
