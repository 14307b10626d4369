from proxy.system.process import import_structlog_without_rich

if __name__ == "__main__":
    import_structlog_without_rich()
    from proxy.server.workers.child import main

    main()
