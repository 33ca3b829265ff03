"""The main window's frame: menus, the status bar, the tray and help."""
