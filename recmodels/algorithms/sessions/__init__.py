"""The session model: directed co-visitation, and a ranker of the items that continue a session."""
