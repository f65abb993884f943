from jaxblr.cli import main

main()
