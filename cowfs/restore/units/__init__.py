"""Plans for files that go back together or not at all: repositories, databases and dependency trees."""
