touch todo.md
