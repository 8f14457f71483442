from attnfield.cli import main

main()
